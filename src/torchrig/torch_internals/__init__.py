"""Every use of a name that torch keeps private, and so may change in any release.

A private name is looked up only when it is needed, together with a phrase that names the feature
that needs it. If torch has dropped the name, only that feature fails, and its error says so.
"""
