"""Saving a job as a template, and submitting from one."""

import uuid
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils.html import escape
from django.views.decorators.http import require_POST

from portal.accounts.models import User
from portal.jobs import access, services, templates
from portal.jobs.models import Job, Template
from portal.web import typed
from portal.web.common import SignedIn, errors_into, posted, require, save

PREFIX = "parameter_"


def _parameters(text: str) -> list[dict[str, Any]]:
    """Lines of NAME, NAME = default, or NAME = first | second."""
    found = []
    for line in filter(None, map(str.strip, text.splitlines())):
        name, equals, rest = (part.strip() for part in line.partition("="))
        choices = [choice.strip() for choice in rest.split("|")]
        default = choices[0] if equals else None
        found.append({"name": name, "default": default, "choices": choices if choices[1:] else []})
    return found


def _parameter_line(parameter: dict[str, Any]) -> str:
    if parameter["default"] is None:
        return str(parameter["name"])
    values = dict.fromkeys([parameter["default"], *parameter["choices"]])
    return f"{parameter['name']} = {' | '.join(values)}"


class SaveForm(forms.Form):
    name = forms.CharField(max_length=100)
    description = forms.CharField(max_length=500, required=False)
    parameters = typed.Parsed(
        _parameters,
        "EPOCHS = 10\nMODEL = small | large\nDATASET",
        widget=forms.Textarea({"rows": 4}),
        help_text="Each becomes a field, and reaches the job as a variable such as $EPOCHS. "
        "Give a default after =, or choices with |.",
    )
    team = forms.ChoiceField(
        label="Who may use it",
        required=False,
        help_text="They see its command and its environment.",
    )

    def __init__(self, user: User, data: Any, initial: dict[str, Any]) -> None:
        super().__init__(data, initial=initial, label_suffix="")
        teams = self.fields["team"]
        assert isinstance(teams, forms.ChoiceField)
        teams.choices = [("", "only me"), *((t.name, f"team {t}") for t in user.own_teams)]


class UseForm(forms.Form):
    key = forms.CharField(
        widget=forms.HiddenInput, required=False, max_length=64, initial=uuid.uuid4
    )
    name = forms.CharField(label="The job's name", required=False)

    def __init__(self, template: Template, data: Any) -> None:
        super().__init__(
            data, initial={"name": template.spec.get("name") or template.name}, label_suffix=""
        )
        for each in template.parameters:
            options = {
                "label": each["name"],
                "initial": each["default"],
                "required": each["default"] is None,
            }
            options["help_text"] = escape(each["help"])
            choices = [(choice, choice) for choice in each["choices"]]
            self.fields[PREFIX + each["name"]] = (
                forms.ChoiceField(choices=choices, **options)
                if choices
                else forms.CharField(**options)
            )


def template_list(request: SignedIn) -> HttpResponse:
    return render(request, "templates/list.html", {"templates": templates.visible_to(request.user)})


def create(request: SignedIn, pk: int) -> HttpResponse:
    job = get_object_or_404(Job, pk=pk)
    require(access.may_look_inside(request.user, job), access.PRIVATE)
    return _edit(request, None, {"spec": services.as_submitted(job)}, {"name": job.given_name})


def edit(request: SignedIn, pk: int) -> HttpResponse:
    template = get_object_or_404(request.user.templates, pk=pk)
    lines = "\n".join(map(_parameter_line, template.parameters))
    initial = {**vars(template), "team": template.team, "parameters": lines}
    return _edit(request, template, {"spec": template.spec}, initial)


def _edit(
    request: SignedIn, template: Template | None, kept: dict[str, Any], initial: dict[str, Any]
) -> HttpResponse:
    form = SaveForm(request.user, posted(request), initial)
    if form.is_valid():
        helps = {each["name"]: each["help"] for each in template.parameters} if template else {}
        parameters = [
            p | {"help": helps.get(p["name"], "")} for p in form.cleaned_data["parameters"] or ()
        ]
        data = form.cleaned_data | kept | {"parameters": parameters}
        with errors_into(form):
            serializer = templates.TemplateSerializer(
                template, data, context={"user": request.user}
            )
            return redirect("template", save(serializer).pk)
    context = {"form": form, "template": template, "spec": kept["spec"]}
    return render(request, "templates/edit.html", context, status=400 if form.errors else 200)


def use(request: SignedIn, pk: int) -> HttpResponse:
    template = get_object_or_404(templates.visible_to(request.user), pk=pk)
    form = UseForm(template, posted(request))
    if form.is_valid():
        data = form.cleaned_data
        values = {k.removeprefix(PREFIX): v for k, v in data.items() if k.startswith(PREFIX)}
        with errors_into(form):
            key = data["key"] and services.digest_of(data)
            return redirect(
                templates.submit(request.user, template, values, {"name": data["name"]}, key)
            )
    context = {"form": form, "template": template, "spec": template.spec}
    return render(request, "templates/use.html", context, status=400 if form.errors else 200)


@require_POST
def delete(request: SignedIn, pk: int) -> HttpResponse:
    get_object_or_404(request.user.templates, pk=pk).delete()
    messages.success(request, "The template is deleted.")
    return redirect("templates")
