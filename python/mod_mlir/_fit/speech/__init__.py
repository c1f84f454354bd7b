"""Fits Whisper's encoder, which hears every clip padded to a window of 30 seconds, with no mask to say so.

A router before the first block tells sound from padding, and only sound takes the blocks, whose weights stay as they
are. The decoder attends to the padding's rows, so they get a low-rank map towards what the dense encoder gives them.
`recordings` reads the user's folder, `padding` has the two regressions, `judge` scores, and `run` leads through them.
"""
