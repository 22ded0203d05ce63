"""One file for each layout of labelled data. No error quotes a text: it may be clinical."""
