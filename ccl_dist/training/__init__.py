"""One `fit`, its loop, and `FairEncoder`."""
