"""What a client of a real server can see of a finding. A script has one of these."""
