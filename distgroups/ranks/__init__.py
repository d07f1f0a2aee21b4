"""Small messages between ranks, as JSON through the process group's store. Tensors go through the group itself.

There is one mechanism, the `Round`, and there are two policies over it:

- `Exchange` waits for the outcome, and names the ranks that never came. It serves collective calls.
- `Board` goes on, and looks for the outcome later. It serves those who cannot know that the others will come.

A launcher's store outlives a restart, so each policy numbers the attempts at the job and puts that in its keys.
"""
