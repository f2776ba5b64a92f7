"""Runs a user's command with our hooks in it, its writes set aside, and no process left behind.

One such run is called a trial. A write that is "set aside" goes to a temporary copy, which the
command sees in place of the real file. So a script can overwrite or delete its checkpoints as it
always does, and the real ones stay as they are. Each mechanism that ensures this is called a guard.

Three kinds of process take part. They talk through the files of one folder, the channel, which
`layout` describes.

1. The job. `run.Sandbox` starts the supervisor and waits for the command's reports. `variables`
   makes the command's environment, `failure` explains an early stop, and `used_files` adds what the
   command read to the job's fingerprint. `kept_logs` saves the command's logs of metrics.
2. The supervisor (`supervisor`). It starts the command under the first of the `guards` that works
   here, notes which files it opens (`reads`), and kills all of its processes at the end. `overlay`
   and `redirect/` implement the guards that set writes aside. `commit` uses either to show the
   command the files of another commit.
3. The command. Each of its Python processes runs `startup/sitecustomize.py`, which calls `inside`.
   That installs the hooks in `saves`, `signals`, `cached_reads` and `seeds`, and uses
   `import_hooks` to start an observer once torch has been imported. An observer is a feature's
   module that watches the training from inside, and reports to the job.

`kernel/` wraps the features of Linux that all this needs, and explains each. `watch` stands apart:
it notes the files that an ordinary experiment reads, and guards nothing.
"""
