from quantship.cli import app

app(prog_name="quantship")
