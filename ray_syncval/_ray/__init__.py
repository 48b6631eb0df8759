"""Every private Ray name that the package uses. `contract` lists them.

Importing this package, or `inputs`, does not import Ray.
"""
