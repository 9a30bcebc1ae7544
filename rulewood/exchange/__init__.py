"""Model import and export: PMML, SQL, rule files, decision tables and scikit-learn trees."""
