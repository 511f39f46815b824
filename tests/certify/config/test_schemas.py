import json

import jsonschema
import pytest
import yaml

from certify.loading import shipped_configs
from certify.schemas import current
from tests.certify.samples import sample_evidence, sample_report


def test_the_shipped_schemas_are_current():
    stale = [path.name for path, text in current().items() if path.read_text() != text]
    assert not stale, "Run: python -m certify.schemas"


def test_the_schemas_take_real_documents_and_refuse_a_misspelt_key():
    config, report = (jsonschema.Draft202012Validator(json.loads(it)) for it in current().values())
    for name in "default", "megatron-ep8", "vllm-grpo":
        config.validate(yaml.safe_load(shipped_configs()[name].read_text()))
    report.validate(sample_report(sample_evidence(ulps=1)).model_dump(mode="json"))
    with pytest.raises(jsonschema.ValidationError):
        config.validate({"sampling": {"temprature": 0.7}})
