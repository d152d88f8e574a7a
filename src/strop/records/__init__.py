"""The tuning database."""

from strop.records.standings import Standing, standings
from strop.records.store import Store, database_path
from strop.records.types import Measurement, Status, StoredPlan, Timing, Trial

__all__ = ["Measurement", "Standing", "Status", "Store", "StoredPlan", "Timing", "Trial", "database_path", "standings"]
