"""Every error that Rollfleet raises. Each has the HTTP status that carries it from the gateway to a client."""


class RollfleetError(Exception):
    """The root of the tree."""

    status = 500


class ManifestError(RollfleetError):
    """A RolloutCluster manifest cannot be read or is not valid."""

    status = 400


class InvalidRequestError(RollfleetError):
    """The fleet refused a request. Sending it again will not help."""

    status = 400


class AuthenticationError(RollfleetError):
    """The token is missing or wrong."""

    status = 401


class UnavailableError(RollfleetError):
    """The fleet cannot be reached, or cannot do the work now."""

    status = 503


class WeightsError(InvalidRequestError):
    """The weights were refused, and the fleet's version is unchanged."""


class StaleBaseError(WeightsError):
    """A delta was made against weights that are no longer the fleet's."""

    status = 409


class StoreError(RollfleetError):
    """The weight store cannot be opened, read or written."""

    status = 507


class SampleError(RollfleetError):
    """A sample could not be finished: its logprobs were not finite, or it crashed every engine that ran it."""

    status = 422


class NotFoundError(InvalidRequestError):
    """A request names a model or a session that the fleet does not have."""

    status = 404


class TooLargeError(InvalidRequestError):
    """A request is over a stated limit."""

    status = 413
