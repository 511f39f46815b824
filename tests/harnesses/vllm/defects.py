"""vLLM's stock layers, with a defect like the one that 0.26.0 has on a GPU."""

from harnesses.vllm import VllmHarness


class NormChangesAt256Rows(VllmHarness):
    def load(self, beside=None):
        super().load(beside)
        norm = self.network.model.layers[0].post_attention_layernorm
        usual = norm.forward

        def forward(x, residual):
            """In place, like the fused kernel."""
            y, total = usual(x, residual)
            return x.copy_(y if len(x) < 256 else y * 3 / 3), residual.copy_(total)

        norm.forward = forward
