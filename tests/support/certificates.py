import subprocess


def certificate(folder, *names):
    """Makes one that signs itself, for names such as DNS:mesh. Returns it and its key."""
    public, private = folder / "public.crt", folder / "private.key"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=groupmesh -days 2 -addext"
    files = "-keyout", private, "-out", public
    command = [*request.split(), f"subjectAltName={','.join(names)}", *files]
    subprocess.run(command, check=True, capture_output=True)
    return str(public), str(private)
