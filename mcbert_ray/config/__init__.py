"""The experiment file: typed configuration classes, validated before any work starts."""
