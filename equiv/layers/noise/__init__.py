"""The noise of a right device, against which dumps and runtimes are judged."""
