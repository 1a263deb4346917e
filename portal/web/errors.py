from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if request.path.startswith("/api/"):
        return JsonResponse(
            {"detail": "No such route. They are listed at /api/v1/docs/."}, status=404
        )
    return render(request, "404.html", status=404)
