"""Lists the jobs of one or more logs, with those in trouble first."""

from elasticboard.listing.jobs import Listing
from elasticboard.listing.summary import Only, Summary, matching, summarise

__all__ = ["Listing", "Only", "Summary", "matching", "summarise"]
