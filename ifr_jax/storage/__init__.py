"""Files on a disk or in a bucket, and the versioned formats of what users store."""
