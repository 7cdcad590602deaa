"""Experience on disk: TF-Agents' TFRecord format, RLDS and Minari."""
