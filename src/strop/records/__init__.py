"""The tuning database."""

from strop.records.standings import Standing, standings
from strop.records.store import RecordStore, database_path
from strop.records.types import Measurement, Status, StoredPlan, Timing, Trial

__all__ = [
    "Measurement",
    "RecordStore",
    "Standing",
    "Status",
    "StoredPlan",
    "Timing",
    "Trial",
    "database_path",
    "standings",
]
