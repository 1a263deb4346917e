from typing import ClassVar

from django.db import models

from portal.accounts.models import Team, User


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
