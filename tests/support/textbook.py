"""Small textbook datasets with worked examples."""

import polars as pl

COMPUTER = """\
age,income,student,credit_rating,buys_computer
<=30,high,no,fair,no
<=30,high,no,excellent,no
31..40,high,no,fair,yes
>40,medium,no,fair,yes
>40,low,yes,fair,yes
>40,low,yes,excellent,no
31..40,low,yes,excellent,yes
<=30,medium,no,fair,no
<=30,low,yes,fair,yes
>40,medium,yes,fair,yes
<=30,medium,yes,excellent,yes
31..40,medium,no,excellent,yes
31..40,high,yes,fair,yes
>40,medium,no,excellent,no
"""

NOTEBOOK = """\
年齡,婚姻,收入,購買筆記型電腦
24,單身,80,否
28,單身,45,否
35,單身,25,是
32,已婚,40,否
40,已婚,20,否
42,已婚,22,否
38,已婚,35,否
29,單身,60,否
22,已婚,18,否
33,已婚,38,否
25,已婚,55,是
50,已婚,42,否
35,單身,36,是
45,已婚,28,否
37,單身,44,是
18,單身,25,否
"""


def parse_table(text):
    return pl.read_csv(text.encode())
