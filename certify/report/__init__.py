"""A run's folder: the report, its evidence, and showing them."""

REPORT_FILE = "report.json"
EVIDENCE_FILE = "evidence.safetensors"
SIGNATURE_FILE = "report.sigstore.json"
LOGS_FOLDER = "logs"
