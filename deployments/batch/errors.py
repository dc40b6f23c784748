"""A failure that ends more than one record."""


class JobError(Exception):
    """The job, or one of its files, cannot go on. The text is for the user."""


class ServerError(JobError):
    """No other file would fare better."""
