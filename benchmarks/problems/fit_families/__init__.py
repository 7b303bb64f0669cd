"""Families of fits as a user would write them: raw data and named parameters.

A family marked `held_out` has data that no tuning problem uses, and no default of the
package was chosen on it.
"""

from benchmarks.problems.fit_families import curves, regressions
from benchmarks.problems.fit_families.family import Family

FAMILIES: dict[str, Family] = {
    family.name: family for family in (*regressions.FAMILIES, *curves.FAMILIES)
}
