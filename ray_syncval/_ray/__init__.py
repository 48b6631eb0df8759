"""Every private Ray name that the package uses. `contract` lists and checks them.

Each folder is one process. The modules beside them serve several. Importing this package,
`context` or `contract` does not import Ray.
"""
