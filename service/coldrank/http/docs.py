"""`/docs`: Swagger UI, served from the installed `fastapi-offline` package, so that it loads nothing from elsewhere."""

from fastapi.openapi.docs import get_swagger_ui_html
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles


def docs_routes() -> list[BaseRoute]:
    page = get_swagger_ui_html(  # its addresses are relative, so that it also works under a proxy's prefix
        openapi_url="openapi.json",
        title="coldrank",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="docs/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )
    return [
        Route("/docs", page, methods=["GET"]),
        Mount("/docs", StaticFiles(packages=[("fastapi_offline", "static")])),
    ]
