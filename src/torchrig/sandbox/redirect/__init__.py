"""The guard that needs no namespace: the supervisor answers the command's calls on files.

The kernel pauses the command at each such call. If the command opens `model.pt` for writing, the
supervisor opens a copy and hands over that descriptor. Later calls on `model.pt` lead to the copy.

- `view` keeps the table of changes, and finds where a path is stored. Start there.
- `calls` has a method for each kind of call.
- `changes` creates, removes and renames entries of the view.
- `listings` lists a folder that has changes.
- `restarts` handles the few calls that the supervisor cannot make on the command's behalf.
"""
