"""Flags for storage features that Beam has no option for."""

SWITCHES = ("--s3_anonymous", "--azure_anonymous", "--s3_requester_pays", "--gcs_requester_pays")
VALUE_FLAGS = ("--s3_kms_key_id", "--gcs_kms_key_name")
