"""What the names of saves say, for every trainer that leaves naming to the job."""
