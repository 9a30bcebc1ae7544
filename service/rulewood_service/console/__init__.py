"""The read-only web console for a model store, and the audit report that shares its templates."""
