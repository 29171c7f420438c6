"""The version of this build."""

VERSION = "0.2.0"
