from django.urls import path
from drf_spectacular.renderers import OpenApiJsonRenderer
from drf_spectacular.views import SpectacularAPIView, SpectacularSwaggerView
from rest_framework.routers import SimpleRouter

from portal.api import cluster, jobs, nodes, people, scheduler

router = SimpleRouter()
router.register("jobs", jobs.JobViewSet, basename="job")
router.register("nodes", nodes.NodeViewSet, basename="node")
router.register("teams", people.TeamViewSet)
router.register("users", people.UserViewSet)
router.register("tokens", people.TokenViewSet)

app_name = "api"
urlpatterns = [
    *router.urls,
    path("me/", people.MeView.as_view()),
    path("cluster/", cluster.ClusterView.as_view()),
    path("scheduler/", scheduler.SchedulerView.as_view()),
    path("usage.csv", cluster.UsageView.as_view(), name="usage"),
    path("join-tokens/", nodes.JoinTokenView.as_view()),
    path("agent/join/", nodes.JoinView.as_view()),
    path("agent/install.sh", nodes.InstallerView.as_view()),
    path(
        "schema/", SpectacularAPIView.as_view(renderer_classes=[OpenApiJsonRenderer]), name="schema"
    ),
    path("docs/", SpectacularSwaggerView.as_view(url_name="api:schema"), name="docs"),
]
