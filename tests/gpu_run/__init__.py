"""`make test-gpu`: a short run on a machine that may lack the network and some frameworks."""
