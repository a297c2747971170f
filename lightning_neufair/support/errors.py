"""The errors that a user can fix. Anything else that is raised is a fault of ours, or of a library."""


class UserError(Exception):
    """Its message names the cause and the remedy, so the commands show it without a traceback."""


class InputError(UserError, ValueError):
    """A value in the options, the data or a stored file cannot be used."""


class InputTypeError(UserError, TypeError):
    """Something of the wrong type was passed."""
