"""The transport-independent prediction service, model cache and traffic split."""
