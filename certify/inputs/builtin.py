"""The prompts of a run that names no file. Editing one changes the default `bits_digest`."""

# Their lengths differ widely, so that a batch of them is ragged.
QUESTIONS = (
    "Why is ice cold?",
    "Name three uses for a length of old rope.",
    "Translate into English: « Où est la bibliothèque ? » and 今日は晴れです。",
    "What does this return for n = 5?\n\ndef f(n):\n"
    "    return sum(i * i for i in range(n) if i % 2)\n\nExplain why.",
    "A ferry carries 48 cars and makes 7 crossings a day. On Monday it was full on all but two "
    "crossings, when it was half empty. How many cars did it carry?",
    "Write the opening of a story about a lighthouse keeper who finds that the tide tables have "
    "been wrong by one minute every day for a year, and who sets out along the coast to learn "
    "where all of the missing time has gone.",
)
