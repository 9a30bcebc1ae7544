"""Decision policies: knock-out rules, the fallback for missing and unseen inputs, and score bands."""
