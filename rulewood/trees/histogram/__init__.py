"""The default tree learner, which searches for splits in histograms of binned features."""
