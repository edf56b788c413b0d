"""A run's copy on the Hub.

The top of the repository holds the newest model, its card and the metrics. `last-checkpoint/` holds a whole checkpoint,
and `resume.json` lists its files. `snapshots` lays out such a push, `uploads` queues it and `repository` commits it.
`commits` tells which run pushed what, `tags` tags the steps and frees storage, and `restore` fetches the run back.
"""
