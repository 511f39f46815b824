"""A run's folder: the report and its evidence."""

REPORT_FILE = "report.json"
EVIDENCE_FILE = "evidence.safetensors"
SIGNATURE_FILE = "report.sigstore.json"
LOGS_FOLDER = "logs"
