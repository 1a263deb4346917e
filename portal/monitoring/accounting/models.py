"""Monthly spending, and the sums by day that speed up reports."""

from typing import ClassVar

from django.db import models

from portal.people.models import Team, User


class Spending(models.Model):
    """What a team or a user with a budget had spent of a month, when it was last counted."""

    team = models.ForeignKey(Team, models.CASCADE, null=True, related_name="+")
    user = models.ForeignKey(User, models.CASCADE, null=True, related_name="+")
    month = models.DateField()
    spent = models.FloatField(default=0)
    told_percent = models.PositiveIntegerField(default=0)

    class Meta:
        constraints: ClassVar = [
            models.UniqueConstraint(fields=["month", "team"], name="one_spending_a_team"),
            models.UniqueConstraint(fields=["month", "user"], name="one_spending_a_user"),
        ]


class Sums(models.Model):
    """The sums of the claims closed by `Summed.through`. A cache: it can be rebuilt from them."""

    day = models.DateField()
    team = models.ForeignKey(Team, models.CASCADE, related_name="+", db_index=False)
    gpu_type = models.CharField(max_length=128)
    # Then it sums all the other claims, as they stood at `Summed.provisional_at`.
    is_provisional = models.BooleanField(default=False)
    held_ns = models.BigIntegerField(default=0)  # room for a day of 100,000 GPUs
    sampled_s = models.FloatField(default=0)
    used_s = models.FloatField(default=0)
    energy_j = models.FloatField(null=True)

    class Meta:
        abstract = True


class DaySum(Sums):
    owner = models.ForeignKey(User, models.CASCADE, related_name="+", db_index=False)

    class Meta:
        indexes: ClassVar = [
            models.Index(
                fields=["day"], condition=models.Q(is_provisional=True), name="provisional_sums"
            )
        ]
        constraints: ClassVar = [
            models.UniqueConstraint(
                fields=["day", "team", "owner", "gpu_type", "is_provisional"], name="one_day_sum"
            )
        ]


class TeamDaySum(Sums):
    """A team's `DaySum` rows as one, so that a report by team costs the same for more users."""

    class Meta:
        indexes: ClassVar = [models.Index(fields=["day"], name="team_sums_by_day")]


class Summed(models.Model):
    """How far the `DaySum` rows go. Without this one row, or in another zone, they are ignored."""

    through = models.DateTimeField()  # the claims closed until then
    provisional_at = models.DateTimeField(null=True)  # while null, provisional rows are ignored
    time_zone = models.CharField(max_length=64)
