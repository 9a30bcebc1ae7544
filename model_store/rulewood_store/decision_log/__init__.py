"""The decision log: a tamper-evident record of served predictions, stored in hash chains."""
