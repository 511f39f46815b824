"""SGLang's own scheduler, for generation. Every SGLang process imports this, so it stays empty."""
