"""vLLM, with defects like those that its releases have had."""

import sys

from harnesses.vllm import VllmHarness, compat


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


class NormalisesPromptsOtherwise(VllmHarness):
    def load(self, beside=None):
        super().load(beside)
        prompts = sys.modules[type(self._internals.runner.prompt_logprobs_worker).__module__]

        def scores(usual, logits, count, tokens, **options):
            logprobs = logits.float().softmax(-1).log().gather(1, tokens[:, None])
            return usual(logits, count, tokens, **options)._replace(logprobs=logprobs)

        compat.wrap(prompts, "compute_topk_scores", scores)
