import django_filters

from portal.audit.models import Action


class EntryFilter(django_filters.FilterSet):  # type: ignore[misc]
    actor = django_filters.CharFilter()
    kind = django_filters.CharFilter()
    action = django_filters.ChoiceFilter(choices=Action.choices)
    subject = django_filters.CharFilter()
    search = django_filters.CharFilter("subject", "icontains", label="Part of the subject")
    since = django_filters.IsoDateTimeFilter("at", "gte", label="At or after this time")
    until = django_filters.IsoDateTimeFilter("at", "lt", label="Before this time")
