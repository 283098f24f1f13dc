"""What the replicas and the processes of a job exchange and agree on."""
