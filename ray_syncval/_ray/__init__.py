"""Every private Ray name that the package uses. `contract` checks for them.

Importing this package, or `inputs`, does not import Ray.
"""
