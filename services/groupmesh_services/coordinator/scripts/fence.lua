if get('state') == 'running' then detach() end
