import pytest
import torch

from certify.families import presets
from certify.protocol import Model
from harnesses.models import synthetic
from harnesses.transformers.loading import load_model

CPU = torch.device("cpu")


def bits(seed=0, name="a.weight", device=CPU):
    return synthetic.synthetic_tensor(seed, name, (37, 53), device).view(torch.int16).tolist()


def test_values_depend_on_seed_and_name_alone(monkeypatch):
    first = bits()
    assert bits(seed=1) != first != bits(name="b.weight")
    monkeypatch.setattr(synthetic, "CPU_CHUNK", 100)
    assert bits() == first


@pytest.mark.gpu
def test_a_gpu_makes_the_same_values():
    assert bits(device=torch.device("cuda")) == bits()


@pytest.mark.parametrize("tied", [False, True])
def test_a_deep_model_spreads_its_routing_and_its_predictions(tied):
    config = presets()["tiny-moe"] | {"num_hidden_layers": 24, "tie_word_embeddings": tied}
    network = load_model(Model("deep", config, None, 0), torch.float32, CPU, lambda tokens: None)
    with torch.no_grad():
        output = network(torch.arange(1, 1000, 5)[None], output_router_logits=True)
    assert len(output.router_logits[-1].topk(4).indices.unique()) == 16
    assert output.logits.softmax(-1).max(-1).values.mean() < 0.3
    assert len(output.logits.argmax(-1).unique()) > 100
