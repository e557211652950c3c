"""Nodes that come and go: the host, torchrun's rendezvous, and who has frozen."""
