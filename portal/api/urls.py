"""Every route under /api/v1/."""

from django.urls import path, register_converter
from drf_spectacular.renderers import OpenApiJsonRenderer
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerSplitView
from rest_framework.routers import SimpleRouter

from portal.api import (
    accounting,
    agent_install,
    attention,
    audit,
    bridges,
    bulk_actions,
    bulk_submission,
    cluster,
    curves,
    files,
    folders,
    former_members,
    imports,
    job_defaults,
    jobs,
    node_admin,
    nodes,
    notifications,
    outputs,
    people,
    plans,
    reservations,
    scheduler,
    secrets,
    slurm_commands,
    slurm_names,
    templates,
    tokens,
    what_if,
)

register_converter(outputs.FileNameConverter, "file")
router = SimpleRouter()
router.register("jobs", jobs.JobViewSet, basename="job")
router.register("nodes", nodes.NodeViewSet, basename="node")
router.register("bridges", bridges.BridgeViewSet)
router.register("templates", templates.TemplateViewSet)
router.register("notifications", notifications.NoticeViewSet)
router.register("webhooks", notifications.WebhookViewSet)
router.register("slurm-names", slurm_names.SlurmNameViewSet)
router.register("reservations", reservations.ReservationViewSet)
router.register("what-if", what_if.ReplayViewSet)
router.register("teams", people.TeamViewSet)
router.register("users", people.UserViewSet)
router.register("tokens", tokens.TokenViewSet)
router.register("secrets", secrets.SecretViewSet)
router.register("audit", audit.AuditViewSet)

app_name = "api"
urlpatterns = [
    *router.urls,
    *bulk_actions.urlpatterns,
    path("jobs/batch/", bulk_submission.BatchView.as_view()),
    *plans.urlpatterns,
    *curves.urlpatterns,
    *node_admin.urlpatterns,
    path("teams/<str:name>/members/<str:username>/", people.MemberView.as_view()),
    path("imports/", imports.ImportView.as_view()),
    path("me/", people.MeView.as_view()),
    path("me/defaults/", job_defaults.DefaultsView.as_view()),
    path("me/notifications/", notifications.PreferencesView.as_view()),
    path(
        "jobs/<int:pk>/outputs/<file:path>",
        jobs.JobViewSet.as_view({"get": "output"}),
        name="job-output",
    ),
    path(
        "jobs/<int:pk>/outputs.tar",
        outputs.OutputsArchiveView.as_view(),
        name="job-outputs-archive",
    ),
    path("jobs/<int:pk>/outputs-summary/", outputs.OutputsSummaryView.as_view()),
    path("jobs/<int:pk>/files/", folders.ListingView.as_view()),
    path("jobs/<int:pk>/files/<file:path>", folders.FileView.as_view(), name="job-file"),
    path("snapshots/", files.SnapshotsView.as_view(), name="snapshots"),
    path("snapshots/<slug:key>/", files.SnapshotView.as_view(), name="snapshot"),
    path("agent/snapshots/<slug:digest>/", files.AgentSnapshotView.as_view()),
    path("agent/outputs/<slug:key>/", files.AgentOutputsView.as_view()),
    path("slurm/<slug:command>/", slurm_commands.SlurmCommandView.as_view()),
    path("cluster/", cluster.ClusterView.as_view()),
    path("scheduler/", scheduler.SchedulerView.as_view()),
    path("scheduler/pause/", scheduler.PauseView.as_view()),
    path("users/<str:username>/leftover-jobs/", former_members.LeftoversView.as_view()),
    path(
        "users/<str:username>/leftover-jobs/cancel/", former_members.CancelLeftoversView.as_view()
    ),
    path("scheduler/resume/", scheduler.ResumeView.as_view()),
    path("scheduler/release/", scheduler.ReleaseAllView.as_view()),
    path("usage.csv", cluster.UsageView.as_view(), name="usage"),
    path("accounting/", accounting.AccountingView.as_view()),
    path("accounting.csv", accounting.AccountingCsvView.as_view(), name="accounting"),
    path("me/quotas/", accounting.QuotasView.as_view()),
    path("attention/", attention.AttentionView.as_view()),
    path("slurm-history/", what_if.SlurmHistoryView.as_view()),
    path("options/", cluster.OptionsView.as_view()),
    path("join-tokens/", nodes.JoinTokenView.as_view()),
    path("agent/join/", nodes.JoinView.as_view()),
    path("agent/install.sh", agent_install.InstallerView.as_view()),
    path("agent/package/", agent_install.PackageView.as_view()),
    path("agent/leave/", agent_install.LeaveView.as_view()),
    path(
        "schema/", SpectacularAPIView.as_view(renderer_classes=[OpenApiJsonRenderer]), name="schema"
    ),
    path(
        "docs/",
        SpectacularSwaggerSplitView.as_view(url_name="api:schema", template_name="api.html"),
        name="docs",
    ),
]
