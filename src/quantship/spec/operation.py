"""The keys that say when and where a spec runs."""

from datetime import datetime
from typing import Annotated
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, Field, NonNegativeInt

from quantship.steps.common.options import Options, invalid
from quantship.system.text import suggestion

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}


def _cron(text: str) -> str:
    text = _NICKNAMES.get(text.lower(), " ".join(text.split()))
    try:
        if text.count(" ") != 4:  # a sixth field is seconds, first for some and last for others
            raise CronSimError("it needs five fields")
        CronSim(text, datetime.now())
    except CronSimError as error:
        remedy = 'Write minute, hour, day, month and weekday, as in "0 3 * * 1".'
        raise invalid(f"`{text}` is not a cron schedule: {str(error).lower()}", remedy) from None
    return text


def _timezone(name: str) -> str:
    known = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() not in known:
        hint = suggestion(name, known)
        remedy = hint if hint.startswith("Did you") else "Write it like Asia/Shanghai or UTC."
        raise invalid(f"`{name}` is not a time zone", remedy)
    return known[name.lower()]


class Schedule(Options):
    """When a deployment runs by itself."""

    cron: Annotated[str, AfterValidator(_cron)]
    timezone: Annotated[str, AfterValidator(_timezone)] = "UTC"

    shorthand = "cron"


class Trigger(Options):
    """A Prefect event that starts a deployment."""

    event: Annotated[str, Field(min_length=1)]
    resource: str | None = None

    shorthand = "event"


class Runner(Options):
    """A Ray cluster that runs the steps."""

    ray: Annotated[str, Field(min_length=1)]
    gpus: NonNegativeInt | None = None
