"""TFRecord shards, ours and TF-Agents'."""
